"""The forward path: prompt layout, torso, readout, head, probabilities."""
