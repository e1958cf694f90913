# The site's navigation. A folder's .nav.yml orders its pages, and any that it leaves out come last.
nav:
  - Start here: index.md
  - Watch a run: watch
  - Guard a CI job: guard
  - Get the exact loss: loss
  - Find out why a run went wrong: diagnose
  - Write a metric or a callback: write
  - Run at scale: scale
  - Add a host: hosts
  - Reference: reference
  - Examples: project/examples.md
  - Changelog: project/CHANGELOG.md
