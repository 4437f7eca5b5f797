"""SAELens' sparse autoencoders and transcoders, attached to a bridge."""
