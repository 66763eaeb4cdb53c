"""The workstation side: train a backbone with SIDDA and export it as a bundle."""

from edge_adapt.images import Preprocessing
from edge_adapt_export.exporter import export

__all__ = ["Preprocessing", "export"]
