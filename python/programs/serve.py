"""Runs Azure's inference server on the scoring script that its argument names, or with none on an MLflow model."""

import os
import sys


def with_version_at_end(folder: str) -> str:
    """The server takes any other folder for one of several models, and logs a traceback for it."""
    if os.path.basename(folder).isdigit():
        return folder
    link = os.path.join(os.path.dirname(os.getcwd()), "azureml-models", "model", "1")
    os.makedirs(os.path.dirname(link))
    os.symlink(folder, link)
    return link


if __name__ == "__main__":
    own = os.path.dirname(os.path.abspath(__file__))
    script = os.path.abspath(sys.argv[1]) if sys.argv[1] else os.path.join(own, "score_mlflow_online.py")
    # The script's own modules may have the names of these programs.
    sys.path[0] = os.getcwd() if sys.argv[1] else own
    try:
        from azureml_inference_server_http import amlserver
    except ImportError as error:
        sys.exit(f"The environment cannot run a scoring script: {error}. Add azureml-inference-server-http to it.")
    if "AZUREML_MODEL_DIR" in os.environ:
        os.environ["AZUREML_MODEL_DIR"] = with_version_at_end(os.environ["AZUREML_MODEL_DIR"])
    os.environ.setdefault("AML_APP_ROOT", os.getcwd())
    # It has no setting for this, and would take requests from the node's network with no key.
    amlserver.DEFAULT_HOST = "127.0.0.1"
    sys.argv = ["azmlinfsrv", "--entry_script", script, "--port", os.environ["RUNYARD_PORT_server"]]
    amlserver.run()
