"""The workstation side: train a backbone with SIDDA and export it as a bundle."""
