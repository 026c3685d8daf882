"""Why a job hangs or failed: collect evidence on the hosts or from files, and judge it."""
