"""What runs inside each vLLM rank."""
