"""Simple peers, on the same streams, backbones and metrics as GKDE and ODDL."""

from continual_jax.baselines.finetune import FineTune
from continual_jax.baselines.joint import Joint
from continual_jax.baselines.ncm import NearestMean
from continual_jax.baselines.ranpac import RanPAC
from continual_jax.baselines.replay import Replay
from continual_jax.baselines.slda import StreamingLDA
from continual_jax.method import Method

BASELINES: dict[str, type[Method]] = {
    kind.name: kind for kind in (FineTune, Replay, NearestMean, StreamingLDA, RanPAC, Joint)
}
