import re
from collections import Counter
from pathlib import Path

import clusterctl


def test_no_class_name_is_used_twice():
    files = Path(clusterctl.__file__).parent.rglob("*.py")
    names = Counter(name for file in files for name in re.findall(r"(?m)^ *class (\w+)", file.read_text()))
    assert names["Planner"] == 1
    assert [name for name, count in names.items() if count > 1] == []


def test_the_architecture_page_names_real_files_in_twelve_hops():
    page = (Path(__file__).parents[1] / "docs/architecture.md").read_text()
    files = set(re.findall(r"`((?!tests/)[\w/]+\.py)`", page))
    assert [name for name in files if not (Path(clusterctl.__file__).parent / name).exists()] == []
    hops = re.findall(r"(?m)^\| \d+ \|.*", page.partition("## Packages")[0])
    on_the_way = re.findall(r"[\w/]+\.py", "".join(hops))
    assert 0 < len(hops) <= 12
    assert len(set(on_the_way)) == len(on_the_way)
