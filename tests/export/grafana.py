"""Grafana's own schema, from its npm package, and the committed dashboards."""

import json
import subprocess

from tests.support import ROOT, download, need_program

DASHBOARDS = ROOT / "dashboards"
NAMES = ["collective-bandwidth.json", "fleet-health.json", "operator-rollout.json"]
_SCHEMA_VERSION = "13.2.3"
_PACKAGES = [f"@grafana/schema@{_SCHEMA_VERSION}", "ts-json-schema-generator@2.4.0", "typescript@5.9.3"]
_TYPES = "./node_modules/@grafana/schema/dist/types/raw"
_ROOTS = f"""
import type * as core from '{_TYPES}/dashboard/x/types.gen';
import type * as stat from '{_TYPES}/composable/stat/panelcfg/x/types.gen';
import type * as table from '{_TYPES}/composable/table/panelcfg/x/types.gen';
import type * as timeseries from '{_TYPES}/composable/timeseries/panelcfg/x/types.gen';
import type * as trend from '{_TYPES}/composable/trend/panelcfg/x/types.gen';
export interface Roots {{
  dashboard: core.Dashboard;
  stat: {{options: stat.Options; custom?: never}};
  table: {{options: table.Options; custom: table.FieldConfig}};
  timeseries: {{options: timeseries.Options; custom: timeseries.FieldConfig}};
  trend: {{options: trend.Options; custom: trend.FieldConfig}};
}}
"""


def dashboard(name):
    return json.loads((DASHBOARDS / name).read_text())


def schemas():
    """JSON Schemas of a dashboard and of each kind of panel, made once from the package's types."""
    folder = ROOT / ".cache" / f"grafana-schema-{_SCHEMA_VERSION}"
    roots, made = folder / "roots.ts", folder / "schema.json"
    if not made.exists() or roots.read_text() != _ROOTS:
        need_program("npm")
        folder.mkdir(parents=True, exist_ok=True)
        made.unlink(missing_ok=True)
        roots.write_text(_ROOTS)
        install = ["npm", "install", "--prefix=.", "--ignore-scripts", "--no-audit", "--no-fund"]
        download("Grafana's schema", *install, "--fetch-retries=1", *_PACKAGES, cwd=folder)
        generate = ["node_modules/.bin/ts-json-schema-generator", "--path=roots.ts", "--type=Roots"]
        generate += ["--no-type-check", "--expose=none", "--out=draft.json"]
        subprocess.run(generate, cwd=folder, check=True, timeout=200)
        (folder / "draft.json").rename(made)
    definitions = json.loads(made.read_text())["definitions"]
    return {
        name: {**each, "definitions": definitions}
        for name, each in definitions["Roots"]["properties"].items()
    }
