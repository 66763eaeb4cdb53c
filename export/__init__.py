"""The workstation side: train a backbone with SIDDA and export it as a bundle."""

from edge_adapt.images import Preprocessing
from edge_adapt_export.exporter import export
from edge_adapt_export.training.runs import Settings, export_run, train
from edge_adapt_export.training.sidda import SIDDATrainer

__all__ = ["Preprocessing", "SIDDATrainer", "Settings", "export", "export_run", "train"]
