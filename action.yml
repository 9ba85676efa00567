name: Pairing determinism check
description: Runs a training command twice, and fails with the line and the cause if the runs differ in any bit.
inputs:
  command:
    description: The training command, as a shell line. Its Python must already have torch.
    required: true
  steps:
    description: Optimizer steps that each run must reach, and is stopped after. It takes the place of max-steps.
    default: ""
  max-steps:
    description: Optimizer steps after which each run is stopped. It may end sooner.
    default: "10"
  options:
    description: More options for `pairing check`, separated by spaces.
    default: ""
runs:
  using: composite
  steps:
    - name: Install Pairing
      shell: bash
      # In an environment of its own, and with no torch: a check watches the command's, and changes none of its packages.
      run: |
        python -m venv "$RUNNER_TEMP/pairing"
        "$RUNNER_TEMP/pairing/bin/pip" install --quiet --no-deps "$GITHUB_ACTION_PATH"
        "$RUNNER_TEMP/pairing/bin/python" -c 'import importlib.metadata as m; print(*m.requires("sdc-pairing"), sep="\n")' |
          grep --invert-match '^torch' >"$RUNNER_TEMP/pairing/requirements.txt"
        "$RUNNER_TEMP/pairing/bin/pip" install --quiet --no-warn-conflicts --requirement "$RUNNER_TEMP/pairing/requirements.txt"
    - name: Check
      shell: bash
      env:
        COMMAND: ${{ inputs.command }}
        STEPS: ${{ inputs.steps }}
        MAX_STEPS: ${{ inputs.max-steps }}
        OPTIONS: ${{ inputs.options }}
      run: |
        read -r -a options <<<"$OPTIONS"
        if [ -n "$STEPS" ]; then options+=(--steps "$STEPS"); else options+=(--max-steps "$MAX_STEPS"); fi
        "$RUNNER_TEMP/pairing/bin/pairing" check "${options[@]}" -- bash -c "$COMMAND"
