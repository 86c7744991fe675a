"""Data-parallel training in an elastic job."""

from allrail.torch._elastic.sampler import ElasticSampler
from allrail.torch._elastic.trainer import ElasticDataParallel

__all__ = ["ElasticDataParallel", "ElasticSampler"]
