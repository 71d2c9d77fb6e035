"""Puts Runyard's `azureml.core` in front of an installed one, and leaves the other `azureml.*` packages in reach.

Without this file the folder would be a namespace portion, and an installed `azureml/__init__.py` would win over it.
"""

import pkgutil

__path__ = pkgutil.extend_path(__path__, __name__)
