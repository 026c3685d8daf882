"""The `rollout` step and commands."""
