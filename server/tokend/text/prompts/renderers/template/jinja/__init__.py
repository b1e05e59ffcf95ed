"""The Jinja environment that chat templates run in: sandboxed, bounded and tuned. Start at sandbox.py."""
