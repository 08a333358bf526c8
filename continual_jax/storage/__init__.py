"""Saved models: durable files, one checkpoint a part, the folder that holds them, and a model as parts."""
