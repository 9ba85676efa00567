name: Pairing determinism check
description: Runs a training command twice, and fails with the line and the cause if the runs differ in any bit.
inputs:
  command:
    description: The training command, as a shell line. Its Python must already have torch.
    required: true
  steps:
    description: Optimizer steps after which each run is stopped.
    default: "10"
  options:
    description: More options for `pairing check`, separated by spaces.
    default: ""
runs:
  using: composite
  steps:
    - name: Install Pairing
      shell: bash
      run: python -m pip install --quiet "$GITHUB_ACTION_PATH"
    - name: Check
      shell: bash
      env:
        COMMAND: ${{ inputs.command }}
        STEPS: ${{ inputs.steps }}
        OPTIONS: ${{ inputs.options }}
      run: |
        read -r -a options <<<"$OPTIONS"
        python -m pairing check --steps "$STEPS" "${options[@]}" -- bash -c "$COMMAND"
