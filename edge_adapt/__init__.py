"""The device runtime: label-free adaptation of an image classifier on a stream."""
