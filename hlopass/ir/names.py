"""The custom-call targets and frontend attributes that several layers know. docs/formats.md has hlopass's own."""

MARKER_TARGETS = ("pipeline_marker", "xla_pipeline_marker")

INFERRED = "hlopass.inferred"  # its `sharding=` is hlopass's choice, and so no constraint
MANUAL = "hlopass.manual"  # the user wrote it for one device
PLACEMENT = "hlopass.placement"
STAGE = "hlopass.stage"  # on the call of a stage: its name
SHARDY_SHARDING = "xla.sdy.sharding"
