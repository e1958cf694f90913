# The site's navigation. A folder's pages come by themselves: index.md first, then by file name.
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
