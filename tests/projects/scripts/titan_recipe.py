from torchtitan.config.parallelism import ParallelismConfig
from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel


def parallel():
    config = llama3_debugmodel(parallelism=ParallelismConfig(tensor_parallel_degree=2))
    config.training.steps = 10_000
    return config
