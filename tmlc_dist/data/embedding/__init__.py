"""The one path through which pretrained models embed text and images: pinning, streaming and caching."""
