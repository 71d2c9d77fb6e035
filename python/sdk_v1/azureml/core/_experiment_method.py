"""`azureml.pipeline` and `azureml.train` call these while being imported. `Experiment.submit` is not served."""

from typing import Callable, TypeVar

from .._runyard.unserved import placeholders

__getattr__ = placeholders(__name__)

T = TypeVar("T")


def experiment_method(submit_function: object) -> Callable[[T], T]:
    return lambda constructor: constructor


class ExperimentSubmitRegistrar:
    @staticmethod
    def register_submit_function(config_type: object, submit_function: object) -> None:
        pass
