"""The demo, from start to end."""

import re
import sys

import pytest
from support import COMMAND, ROOT, cli, run


@pytest.mark.slow
def test_the_demo_learns_to_tell_unseen_people_apart_and_the_python_examples_run_on_it(tmp_path):
    output = run(*COMMAND, "demo", cwd=tmp_path)
    before, after = map(float, re.search(r"([\d.]+)% before training, ([\d.]+)% after", output).groups())
    assert after < 10 < 25 < before
    assert output.endswith("ocularshards evaluate run --data test-set --out report\n") and "Warning" not in output
    assert "nanobind" not in output
    assert "faces are synthetic" in output and "ocularshards build /data/vggface2" in output
    assert "is no output of this command" in cli("demo", tmp_path, fails=True)

    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    assert "True Threshold(" in run(sys.executable, "-c", "\n".join(examples), cwd=tmp_path / "demo")
