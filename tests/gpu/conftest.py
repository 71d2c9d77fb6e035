import sys
from pathlib import Path

# For its `yard`. The conftest beside that needs a browser, which a GPU machine seldom has.
sys.path.append(str(Path(__file__).resolve().parents[1] / "clients"))
