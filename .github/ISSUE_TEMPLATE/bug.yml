name: Wrong result, crash or slow layer
description: Tell us what you ran and what happened
body:
  - type: textarea
    id: what
    attributes:
      label: What happened, and what did you expect?
      description: Include the model, its split over GPUs, the engine and its release, and the command or code.
    validations:
      required: true
  - type: textarea
    id: report
    attributes:
      label: report.md from `briskmoe report`
      description: >-
        `briskmoe report --preset qwen3.5-fp8` checks one layer on your GPU, and uploads nothing.
        The report can name local paths, so read it first. Without a GPU, paste the output of `briskmoe info`.
      render: markdown
    validations:
      required: true
  - type: textarea
    id: log
    attributes:
      label: The traceback, or the engine's log lines that name briskmoe
      render: text
