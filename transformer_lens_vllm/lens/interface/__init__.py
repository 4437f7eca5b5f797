"""What makes a bridge a `TransformerBridge` and an `nn.Module`, beyond its calls, hooks and weights."""
