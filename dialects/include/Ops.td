// Every operation of the dialect. Each file is a section of docs/ops.md, headed by its comment.

include "Base.td"

include "Elementwise.td"
include "Movement.td"
include "Reductions.td"
include "Contractions.td"
include "Quantisation.td"
include "Control.td"
include "Schedules.td"
include "Kernels.td"
include "Tiles.td"
