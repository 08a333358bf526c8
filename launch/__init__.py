"""The command-line scripts, installed as `continual_launch`."""
