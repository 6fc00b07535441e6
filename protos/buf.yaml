version: v2
lint:
  use:
    - STANDARD
  ignore:
    - inference # The Open Inference Protocol fixes its names.
breaking:
  use:
    - FILE
