#!/usr/bin/env bash
# Races Strata and llama.cpp on one stand-in model, and prints a line of JSON for each result.
#   race_all.sh STRATA LLAMA_SERVER PACK.gguf CASE...
# A case is ENGINE/MACHINE/PROMPTS, perhaps followed by /key=value+key=value: Strata's settings, or the peer's options.
# ENGINE is strata, peer, peer-prompt, which has llama.cpp's best options for prompts and for several streams, or
# peer-split, in which llama.cpp chooses the layers that stay in RAM.
# MACHINE is the free VRAM: 12, 24 or all. pc12 and pc24 are gaming PCs, with 6 cores, AVX2 and nothing that sm_90 adds.
# STREAMS and CONTEXT change what they say, and RACE holds more options for race.py.
# MMPROJ names the file of make_standin_mmproj.py, and then screenshots are timed instead.
set -euo pipefail
if (($# < 4)); then
  sed -n '2,9s/^# //p' "$0" >&2
  exit 2
fi
strata=$1 peer=$2 model=$3 streams=${STREAMS:-1} context=${CONTEXT:-36864}
shift 3

for case in "$@"; do
  IFS=/ read -r engine machine prompts changes <<<"$case"
  vram=${machine#pc} cores=8 settings=kv=int8+max_context=$context+parallel=$streams
  [[ $machine != pc* ]] || cores=6 settings+=+simd=avx2+early_start=0+warpgroup_mma=0
  settings+=${changes:++$changes}
  read -ra options <<<"--pack $(basename "$model" .gguf) --cores $cores --streams $streams --prompts $prompts ${RACE:-}"
  [[ $vram == all ]] || options+=(--vram-gib "$vram")
  read -ra ours <<<"--set ${settings//+/ --set }"
  theirs=${changes:+--${changes//+/ --}}
  read -ra changed <<<"${theirs//=/ }"
  [[ -z ${MMPROJ:-} ]] || options+=(--images 5) ours+=(--set "mmproj=$MMPROJ") changed+=(--mmproj "$MMPROJ")
  cached=(-cmoe -lm none -fit off --moe-cache-mib)
  command=("$peer" -m "$model" -np "$streams" -c "$context" -ctk q8_0 -ctv q8_0 -fa on -cram 0 -ctxcp 0 -bs -t "$cores")
  [[ $engine == peer-split ]] || command+=(-ngl 99)
  case $engine/$vram in
  strata/*) command=("$strata" serve --model "$model" "${ours[@]}") changed=() ;;
  peer-split/*) command+=(-lm none -fitt 400 -b 4096 -ub 4096) ;;
  peer/12) command+=("${cached[@]}" 5300 -b 2048 -ub 2048) ;;
  peer-prompt/12) command+=("${cached[@]}" 3300 -b 4096 -ub 4096) ;;
  peer*/24) command+=("${cached[@]}" 15800 -b 4096 -ub 4096) ;;
  peer/all) command+=(-b 4096 -ub 4096 --spec-type draft-mtp) ;;
  peer-prompt/all) command+=(-b 4096 -ub 4096) ;;
  *) echo "unknown case $case" >&2 && exit 2 ;;
  esac
  python3 "$(dirname "$0")/race.py" --label "$engine/$machine${changes:+/$changes}" "${options[@]}" -- \
    "${command[@]}" "${changed[@]}" --port '{port}'
done
