- id: parity-guard
  name: parity guard
  description: Blocks changes to goldens, pins and limits that no approved revision covers.
  entry: parity guard --base HEAD
  language: system
  pass_filenames: false
  always_run: true
