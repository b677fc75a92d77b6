from .coloured import ColouredSamples, Probed

__all__ = ["ColouredSamples", "Probed"]
