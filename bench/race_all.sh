#!/usr/bin/env bash
# Races Strata and llama.cpp on one stand-in model, and prints a line of JSON for each result.
#   race_all.sh STRATA LLAMA_SERVER MODEL.gguf CASE...
# A case is ENGINE/VRAM/PROMPTS, perhaps followed by /key=value+key=value for Strata. ENGINE is strata, peer or
# peer-prompt, which has llama.cpp's best options for prompts and for several streams. VRAM is 12, 24 or all.
# STREAMS, CONTEXT and PEER_CACHE_MIB change what they say, and RACE holds more options for race.py.
set -euo pipefail
if (($# < 4)); then
  sed -n '2,6s/^# //p' "$0" >&2
  exit 2
fi
strata=$1 peer=$2 model=$3 streams=${STREAMS:-1} context=${CONTEXT:-36864}
shift 3

for case in "$@"; do
  IFS=/ read -r engine vram prompts settings <<<"$case"
  read -ra ours <<<"--set kv=int8 --set max_context=$context --set parallel=$streams ${settings:+--set ${settings//+/ --set }}"
  read -ra options <<<"--cores 8 --streams $streams --prompts $prompts ${RACE:-}"
  [[ $vram == all ]] || options+=(--vram-gib "$vram")
  cached=(-cmoe -lm none -fit off --moe-cache-mib)
  command=("$peer" -m "$model" -np "$streams" -c "$context" -ctk q8_0 -ctv q8_0 -fa on -cram 0 -ctxcp 0 -bs -ngl 99 -t 8)
  case $engine/$vram in
  strata/*) command=("$strata" serve --model "$model" "${ours[@]}") ;;
  peer/12) command+=("${cached[@]}" "${PEER_CACHE_MIB:-5300}" -b 2048 -ub 2048) ;;
  peer-prompt/12) command+=("${cached[@]}" 3300 -b 4096 -ub 4096) ;;
  peer*/24) command+=("${cached[@]}" 15800 -b 4096 -ub 4096) ;;
  peer/all) command+=(-b 4096 -ub 4096 --spec-type draft-mtp) ;;
  peer-prompt/all) command+=(-b 4096 -ub 4096) ;;
  *) echo "unknown case $case" >&2 && exit 2 ;;
  esac
  python3 "$(dirname "$0")/race.py" --label "$engine/$vram${settings:+/$settings}" "${options[@]}" -- "${command[@]}" --port '{port}'
done
