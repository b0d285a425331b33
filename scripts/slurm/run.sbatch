#!/usr/bin/env bash
# One stretch of a run. Give a command that continues by itself:
#
#   run.sbatch ovl eval ... --run-dir DIR
#   run.sbatch ovl compat spatialclaw ... --resume
#
#SBATCH --time=04:00:00
#SBATCH --nodes=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=48G
#SBATCH --output=%x-%j.log
set -uo pipefail

(($#)) || { echo "usage: run.sbatch COMMAND ..." >&2; exit 2; }
export SERVE_JSON=${SERVE_JSON:-serve.json}  # as in model.sbatch; its servers get MODEL_API_KEY
"$@"
status=$?
# Done, or wrong in a way that the next job would only repeat. After anything else, that one goes on.
if [[ -n ${OVL_CHAIN:-} && $status =~ ^(0|2|126|127)$ ]]; then
  scancel --state=PENDING "--name=$OVL_CHAIN" "--user=$(id -un)"
fi
exit "$status"
