append_unmatched: true
nav:
  - index.md
  - keys.md
  - functions.md
  - callbacks.md
  - guards.md
  - hooks.md
  - metrics.md
  - adapters.md
  - sinks.md
  - layouts.md
  - host.md
  - testing.md
