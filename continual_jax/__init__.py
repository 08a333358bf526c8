"""What GKDE and ODDL share: data, streams, backbones, metrics, checkpoints and baselines."""
