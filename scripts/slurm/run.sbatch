#!/usr/bin/env bash
# One job of a run. Give a command that resumes when it is repeated:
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
# Cancel the rest of the chain after success, or after an error that the next job would repeat.
if [[ -n ${OVL_CHAIN:-} && $status =~ ^(0|2|126|127)$ ]]; then
  scancel --state=PENDING "--name=$OVL_CHAIN" "--user=$(id -un)"
fi
exit "$status"
