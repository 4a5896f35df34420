#!/usr/bin/env bash
# Races Strata and llama.cpp on one stand-in model, and prints a line of JSON for each result.
#   race_all.sh STRATA LLAMA_SERVER MODEL.gguf CASE...
# A case is ENGINE/VRAM/PROMPTS, perhaps with /key=value for Strata. ENGINE is strata, peer or peer-prompt, which has
# llama.cpp's best options for prompts, not for decoding. VRAM is 12, 24 or all. More options for race.py go in RACE.
set -euo pipefail
if (($# < 4)); then
  sed -n '2,5s/^# //p' "$0" >&2
  exit 2
fi
strata=$1 peer=$2 model=$3
shift 3

for case in "$@"; do
  IFS=/ read -r engine vram prompts setting <<<"$case"
  read -ra options <<<"--cores 8 --prompts $prompts ${RACE:-}"
  [[ $vram == all ]] || options+=(--vram-gib "$vram")
  cached=(-cmoe -lm none -fit off --moe-cache-mib)
  command=("$peer" -m "$model" -np 1 -c 36864 -ctk q8_0 -ctv q8_0 -fa on -cram 0 -ctxcp 0 -bs -ngl 99 -t 8)
  case $engine/$vram in
  strata/*) command=("$strata" serve --model "$model" --set kv=int8 --set max_context=36864 ${setting:+--set "$setting"}) ;;
  peer/12) command+=("${cached[@]}" "${PEER_CACHE_MIB:-5300}" -b 2048 -ub 2048) ;;
  peer-prompt/12) command+=("${cached[@]}" 3300 -b 4096 -ub 4096) ;;
  peer*/24) command+=("${cached[@]}" 15800 -b 4096 -ub 4096) ;;
  peer/all) command+=(-b 4096 -ub 4096 --spec-type draft-mtp) ;;
  peer-prompt/all) command+=(-b 4096 -ub 4096) ;;
  *) echo "unknown case $case" >&2 && exit 2 ;;
  esac
  python3 "$(dirname "$0")/race.py" --label "$engine/$vram${setting:+/$setting}" "${options[@]}" -- "${command[@]}" --port '{port}'
done
