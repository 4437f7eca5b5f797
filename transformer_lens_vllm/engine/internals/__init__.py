"""Every reach into vLLM's private parts on the client side. Check this folder against each new vLLM release."""
