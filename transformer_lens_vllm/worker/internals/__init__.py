"""Every reach into vLLM's private parts on the worker side. Check this folder against each new vLLM release."""
