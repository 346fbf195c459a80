# shellcheck shell=bash
# For scripts that run several checks: one that fails does not stop the rest, and each one's time is reported.

stage_results=()
stage_status=0

# stage NAME COMMAND...: returns the command's verdict.
stage() {
  local start=$SECONDS verdict=passed
  echo "==== $1"
  "${@:2}" || verdict=FAILED stage_status=1
  stage_results+=("$(printf '%-28s %s in %4d s' "$1" $verdict $((SECONDS - start)))")
  echo "==== ${stage_results[-1]}"
  [[ $verdict == passed ]]
}

finish_stages() {
  echo "==== $0 took $SECONDS s"
  printf '%s\n' "${stage_results[@]}"
  exit $stage_status
}
