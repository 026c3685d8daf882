import re
from collections import Counter
from pathlib import Path

import clusterctl


def test_no_class_name_is_used_twice():
    files = Path(clusterctl.__file__).parent.rglob("*.py")
    names = Counter(name for file in files for name in re.findall(r"(?m)^ *class (\w+)", file.read_text()))
    assert names["Planner"] == 1
    assert [name for name, count in names.items() if count > 1] == []
