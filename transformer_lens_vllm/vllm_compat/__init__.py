"""Every import of vLLM, and every reach into its private parts. Check this folder against each new release."""
