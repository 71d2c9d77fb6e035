"""Finding Spark, and giving it the job's configuration."""

from __future__ import annotations

import importlib.util
import os
import re
import shutil
import sys
from pathlib import Path

from .job import Application, Node

LOG_LEVEL = "RUNYARD_SPARK_LOG_LEVEL"
_USUAL_REDACTION = "(?i)secret|password|token|access[.]?key"
_LOGGING = f"""\
rootLogger.level = ${{env:{LOG_LEVEL}:-warn}}
rootLogger.appenderRef.console.ref = console
appender.console.type = Console
appender.console.name = console
appender.console.target = SYSTEM_ERR
appender.console.layout.type = PatternLayout
appender.console.layout.pattern = %d{{yy/MM/dd HH:mm:ss}} %p %c{{1}}: %m%n%ex
logger.native.name = org.apache.hadoop.util.NativeCodeLoader
logger.native.level = error
"""


def find_spark() -> Path:
    """The environment's own comes first, since a plain process inherits its node's SPARK_HOME."""
    package, program = importlib.util.find_spec("pyspark"), shutil.which("spark-submit")
    homes = [
        package and package.origin and Path(package.origin).parent,
        os.environ.get("SPARK_HOME"),
        program and Path(program).resolve().parent.parent,
    ]
    home = next((Path(home) for home in homes if home and Path(home, "jars").is_dir()), None)
    remedy = "Leave `environment` out, or give it a `conda_file`, and Runyard adds Spark and Java."
    if home is None:
        sys.exit(f"The environment has no Spark: no package pyspark, no SPARK_HOME and no spark-submit. {remedy}")
    if not shutil.which("java") and not os.environ.get("JAVA_HOME"):
        sys.exit(f"The environment has no Java: no java on PATH, and no JAVA_HOME. {remedy}")
    return home


def configure(home: Path, scratch: Path, application: Application, node: Node, executors: int) -> None:
    """For every process of Spark's that this one starts."""
    folder, given = scratch / "conf", Path(os.environ.get("SPARK_CONF_DIR", home / "conf"))
    scratch.mkdir(mode=0o700)
    folder.mkdir()
    for file in filter(Path.is_file, given.glob("*")):
        shutil.copyfile(file, folder / file.name)
    if not (folder / "log4j2.properties").exists():
        (folder / "log4j2.properties").write_text(_LOGGING)
    # In a file, so that no command line shows the secret. A later line wins.
    with open(folder / "spark-defaults.conf", "a", encoding="utf-8") as defaults:
        properties = {**_defaults(application, executors), **application.conf, **_fixed(node)}
        properties["spark.redaction.regex"] = _redaction(application)
        defaults.writelines(f"\n{_escaped(key)} {_escaped(value)}" for key, value in properties.items())
    # A plain process may have these from a notebook that has started its scheduler.
    for name in ("SPARK_REMOTE", "SPARK_CONNECT_MODE_ENABLED"):
        os.environ.pop(name, None)
    # Executors are given the driver's name for Python, whose folder may differ between nodes.
    python = Path(sys.executable)
    code = [os.getcwd(), os.path.abspath(os.path.dirname(application.entry_file)), os.environ.get("PYTHONPATH")]
    os.environ.update(
        SPARK_HOME=str(home),
        SPARK_CONF_DIR=str(folder),
        SPARK_LOCAL_DIRS=str(scratch / "local"),
        # Spark's web pages ask for no secret. They bind this address, and its other ports are told theirs.
        SPARK_LOCAL_IP="127.0.0.1",
        PATH=f"{python.parent}:{os.environ['PATH']}",
        PYSPARK_PYTHON=python.name,
        PYSPARK_DRIVER_PYTHON=str(python),
        PYTHONPATH=":".join(filter(None, code)),
    )


def _defaults(application: Application, executors: int) -> dict[str, str]:
    defaults = {
        "spark.executor.cores": str(application.executor_cores),
        "spark.cores.max": str(executors * application.executor_cores),
        "spark.ui.killEnabled": "false",
        "spark.master.ui.decommission.allow.mode": "DENY",
    }
    if application.is_dynamic:
        # There is no shuffle service to keep a released executor's files.
        return {**defaults, "spark.dynamicAllocation.shuffleTracking.enabled": "true"}
    # Otherwise a short job would be done by whichever executor came first.
    return {**defaults, "spark.scheduler.minRegisteredResourcesRatio": "1"}


def _redaction(application: Application) -> str:
    """Spark's pages show Hadoop's and Hive's properties a second time, without their prefix."""
    names = [re.escape(re.sub(r"^spark\.(hadoop\.)?", "", key)) for key in application.secret_keys]
    return "|".join(filter(None, [_USUAL_REDACTION, *names, application.conf.get("spark.redaction.regex")]))


def _fixed(node: Node) -> dict[str, str]:
    return {
        "spark.master": node.master_url,
        "spark.submit.deployMode": "client",
        "spark.authenticate": "true",
        "spark.authenticate.secret": node.secret,
        # It would take applications from anybody.
        "spark.master.rest.enabled": "false",
        "spark.driver.host": node.master_host,
        "spark.ui.port": os.environ.get("RUNYARD_PORT_spark_ui", "0"),
    }


def _escaped(text: str) -> str:
    """For a Java properties file."""
    text = text.replace("\\", "\\\\").replace("\n", "\\n").replace("\r", "\\r")
    return text.replace(":", "\\:").replace("=", "\\=")
