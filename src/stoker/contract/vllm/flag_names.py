"""The names of vLLM's flags, so that one which Stoker lacks is never mistaken for a typo."""

import difflib
from collections.abc import Collection

# These are the flags of `vllm serve` in 0.36, and the arguments of `vllm.LLM` spelt as flags.
_SERVE = """
    --additional-config --aggregate-engine-logging --all2all-backend --all2all-timeout-seconds
    --allow-credentials --allow-deprecated-quantization --allowed-headers --allowed-local-media-path
    --allowed-media-domains --allowed-methods --allowed-origins --anthropic-disabled-thinking-effort
    --api-key --api-server-count --async-scheduling --async-scheduling-depth --attention-backend
    --attention-config --aux-output-config --block-size --cache-aware-admission-threshold
    --cache-aware-admission-window --chat-template --chat-template-config
    --chat-template-content-format --checkpoint-prepare-on-startup --code-revision --cohere-format
    --cohere-is-reasoning-model --collect-detailed-traces --compilation-config --config
    --config-format --convert --cp-kv-cache-interleave-size --cpu-distributed-timeout-seconds
    --cpu-offload-gb --cpu-offload-params --cudagraph-capture-sizes --cudagraph-metrics
    --custom-histogram-buckets --data-parallel-address --data-parallel-backend
    --data-parallel-coordinator-startup-timeout-seconds --data-parallel-external-lb
    --data-parallel-hybrid-lb --data-parallel-multi-port-external-lb --data-parallel-rank
    --data-parallel-rpc-port --data-parallel-size --data-parallel-size-local
    --data-parallel-start-rank --data-parallel-supervisor-port --dbo-decode-token-threshold
    --dbo-prefill-token-threshold --dbo-schedule --dcp-comm-backend --dcp-kv-cache-interleave-size
    --dcp-q-replicate --decode-context-parallel-size --default-chat-template-kwargs
    --default-mm-loras --device-ids --device-memory-utilization --diffusion-config
    --disable-access-log-for-endpoints --disable-chunked-mm-input --disable-custom-all-reduce
    --disable-fastapi-docs --disable-hybrid-kv-cache-manager --disable-log-stats
    --disable-nccl-for-dp-synchronization --disable-sliding-window --disable-uvicorn-access-log
    --distributed-executor-backend --distributed-timeout-seconds --download-dir
    --dp-supervisor-probe-failure-threshold --dp-supervisor-probe-interval-s
    --dp-supervisor-probe-timeout-s --dp-sync-interval --dtype --ec-events-config
    --ec-manager-config --ec-transfer-config --elastic-ep-max-dp-size --enable-auto-tool-choice
    --enable-batch-sharded-sampling --enable-chunked-prefill --enable-cumem-allocator --enable-dbo
    --enable-elastic-ep --enable-ep-weight-filter --enable-eplb --enable-expert-parallel
    --enable-extensible-kv-cache --enable-fault-tolerance --enable-flash-late-interaction
    --enable-flashinfer-autotune --enable-force-include-usage --enable-hc-sp
    --enable-layerwise-nvtx-tracing --enable-log-deltas --enable-log-outputs --enable-log-requests
    --enable-logging-iteration-details --enable-lora --enable-lora-embedding-modules
    --enable-mamba-cache-stochastic-rounding --enable-mamba-shared-prefix-checkpoint
    --enable-mfu-metrics --enable-mixed-moe-lora-format --enable-mm-embeds
    --enable-mm-processor-stats --enable-moe-shared-loras --enable-nccl-comm-suspend
    --enable-offline-docs --enable-per-request-metrics --enable-prefill-hold --enable-prefix-caching
    --enable-prompt-embeds --enable-prompt-token-ids --enable-prompt-tokens-details
    --enable-request-id-headers --enable-return-routed-experts --enable-scale-out
    --enable-server-load-tracking --enable-shm-tensor-arena --enable-sleep-mode --enable-ssl-refresh
    --enable-tokenizer-info-endpoint --enable-tower-connector-lora --enable-trace-replay
    --encoder-cache-size --endpoint-plugin-stop-timeout --enforce-eager --engram-config
    --eplb-config --exclude-tools-when-tool-choice-none --expert-placement-strategy
    --fail-on-environ-validation --fault-tolerance-config --fingerprint-mode --fingerprint-value
    --fully-sharded-loras --gdn-prefill-backend --generation-config --gpu-memory-utilization --grpc
    --grpc-port --h11-max-header-count --h11-max-incomplete-event-size --headless
    --headless-client-handshake-address --hf-config-path --hf-overrides --hf-token --host
    --ignore-patterns --interleave-mm-strings --io-processor-plugin --ir-op-priority
    --jit-monitor-mode --jit-monitor-verbose --kda-decode-backend --kda-prefill-backend
    --kernel-config --kv-cache-dtype --kv-cache-dtype-skip-layers --kv-cache-memory-bytes
    --kv-cache-metrics --kv-cache-metrics-sample --kv-events-config --kv-offloading-backend
    --kv-offloading-size --kv-sharing-fast-prefill --kv-transfer-config --language-model-only
    --limit-mm-per-prompt --linear-backend --load-format --log-error-stack --log-level
    --logging-config --logits-processors --logprobs-mode --long-prefill-token-threshold
    --long-prefill-token-threshold-adaptive --lora-dtype --lora-modules --lora-split-k-reduction
    --lora-target-modules --mamba-backend --mamba-block-size --mamba-cache-dtype
    --mamba-cache-philox-rounds --mamba-config --mamba-prefill-backend --mamba-ssm-cache-dtype
    --mamba-ssu-algorithm --masked-token-ids --master-addr --master-port
    --max-async-kv-loads-per-step --max-cpu-loras --max-cudagraph-capture-size
    --max-expert-lora-rank --max-log-len --max-logprobs --max-lora-cls-labels --max-lora-rank
    --max-loras --max-model-len --max-num-active-seqs --max-num-batched-tokens
    --max-num-inflight-kv-loads --max-num-queued-reqs --max-num-queued-tokens
    --max-num-scheduled-tokens --max-num-seqs --max-parallel-loading-workers --max-tokenize-tokens
    --media-io-kwargs --middleware --mm-device-do-normalize --mm-encoder-attn-backend
    --mm-encoder-attn-dtype --mm-encoder-fp8-scale-path --mm-encoder-fp8-scale-save-every-wrap
    --mm-encoder-fp8-scale-save-margin --mm-encoder-fp8-scale-save-path --mm-encoder-only
    --mm-encoder-tp-mode --mm-hasher-algorithm --mm-ipc-gpu-memory-gb --mm-processor-cache-gb
    --mm-processor-cache-type --mm-processor-device --mm-processor-kwargs --mm-shm-cache-buffer-name
    --mm-shm-cache-max-object-size-mb --mm-tensor-ipc --mm-tensor-refs-config --model
    --model-class-overrides --model-loader-extra-config --model-share-config
    --model-weights --moe-backend --monokernel --nnodes --node-rank --num-gpu-blocks-override
    --numa-bind --numa-bind-cpus --numa-bind-nodes --offload-backend --offload-group-size
    --offload-num-in-group --offload-params --offload-prefetch-step --optimization-level
    --otlp-traces-endpoint --override-generation-config --per-request-spec-decode-metrics
    --performance-mode --pipeline-parallel-size --pooler-config --port --pp-microbatch-min-tokens
    --prefill-context-parallel-size --prefill-hold-max-wait --prefill-hold-ttft-weight
    --prefill-schedule-interval --prefix-cache-retention-interval --prefix-caching-hash-algo
    --prefix-match-unit --profiler-config --pt-load-map-location --quantization
    --quantization-config --ray-workers-use-nsight --reasoning-config --reasoning-effort-map
    --reasoning-parser --reasoning-parser-plugin --release-weight-page-cache --renderer-num-workers
    --replayssm-buffer-len --response-role --return-sampling-mask --return-tokens-as-token-ids
    --revision --root-path --runner --safetensors-load-strategy --safetensors-prefetch-block-size
    --safetensors-prefetch-num-threads --scheduler-cls --scheduler-reserve-full-isl
    --scheduling-policy --seed --served-model-name --show-hidden-metrics-for-version
    --shuffle-safetensors-files --shutdown-timeout --skip-mm-profiling --skip-tokenizer-init
    --sleep-mode-backend --sleep-mode-offload-cudagraph --sleep-preserve-parameter-names
    --sparse-indexer-topk-backend --spec-method --spec-model --spec-tokens --specialize-active-lora
    --speculative-config --sse-keep-alive-interval --ssl-ca-certs --ssl-cert-reqs --ssl-certfile
    --ssl-ciphers --ssl-keyfile --stream-interval --structured-outputs-config --swa-bounded-replay
    --tensor-parallel-size --tokenizer --tokenizer-mode --tokenizer-revision --tokens-only
    --tool-call-parser --tool-parser-plugin --tool-server --tool-strict-level --trust-remote-code
    --trust-request-chat-template --trust-request-mm-kwargs --ubatch-size --uds --use-fp64-gumbel
    --use-replayssm --use-tqdm-on-load --uvicorn-log-level --video-pruning-method
    --video-pruning-rate --watchdog-config --watermark --watermark-config --weight-transfer-config
    --worker-cls --worker-extension-cls -ac -asc -cc -dc -dcp -dp -dpa -dpb -dpe -dph -dpl -dpm -dpn
    -dpp -dpr -ep -n -pcp -pp -q -r -sc -tp
"""
# Only `vllm run-batch`, `vllm chat` and `vllm bench serve` have these.
_OTHER_COMMANDS = """
    --append-result --asr-max-audio-len-sec --asr-min-audio-len-sec --backend --base-url
    --bfcl-categories --blazedit-max-distance --blazedit-min-distance --burstiness
    --chat-template-kwargs --custom-ensure-client-side-data --custom-output-len --dataset-name
    --dataset-path --disable-shuffle --disable-tqdm --enable-metrics --enable-multimodal-chat
    --endpoint --extra-body --frequency-penalty --goodput --header --hf-name --hf-output-len
    --hf-split --hf-subset --ignore-eos --input --input-file --input-len --insecure --label
    --logprobs --lora-assignment --max-concurrency --max-inflight --max-tokens --metadata
    --metric-percentiles --min-p --model-name --no-oversample --no-reranker --no-stream
    --num-prompts --num-warmups --output --output-file --output-len --output-tmp-dir
    --percentile-metrics --plot-dataset-stats --plot-timeline --prefix-repetition-num-prefixes
    --prefix-repetition-output-len --prefix-repetition-prefix-len --prefix-repetition-suffix-len
    --presence-penalty --probe-request-rate --profile --quick --ramp-up-end-rps --ramp-up-start-rps
    --ramp-up-strategy --random-batch-size --random-input-len --random-mm-base-items-per-request
    --random-mm-bucket-config --random-mm-limit-mm-per-prompt --random-mm-num-mm-items-range-ratio
    --random-mm-video-encode-fps --random-output-len --random-prefix-len --random-range-ratio
    --range-ratio --ready-check-timeout-sec --repetition-penalty --request-id-prefix --request-rate
    --result-dir --result-filename --save-detailed --save-result --self-timed --sharegpt-output-len
    --skip-chat-template --spec-bench-category --spec-bench-output-len --speed-bench-category
    --speed-bench-dataset-subset --speed-bench-output-len --stats --system-prompt --temperature
    --timed-trace-chunk-hash-size --timed-trace-label-hash-ids --timed-trace-label-input-length
    --timed-trace-label-output-length --timed-trace-label-timestamp --timed-trace-sec-multiplier
    --timeline-itl-thresholds --top-k --top-p --url --use-beam-search
"""
# vLLM has dropped these, but launch scripts still carry them.
_EARLIER = """
    --calculate-kv-scales --cuda-graph-sizes --device --disable-async-output-proc
    --disable-mm-preprocessor-cache --enable-reasoning --guided-decoding-disable-any-whitespace
    --guided-decoding-disable-fallback --log-config-file --logits-processor-pattern
    --long-lora-scaling-factors --lora-extra-vocab-size --max-long-partial-prefills
    --max-num-partial-prefills --multi-step-stream-outputs --ngram-prompt-lookup-max
    --ngram-prompt-lookup-min --num-lookahead-slots --num-speculative-tokens
    --override-pooler-config --preemption-mode --rope-scaling --rope-theta --scheduler-delay-factor
    --speculative-model --tokenizer-pool-size --use-v2-block-manager
"""
VLLM_SERVE_FLAGS = frozenset((_SERVE + _EARLIER).split())
VLLM_FLAGS = VLLM_SERVE_FLAGS.union(_OTHER_COMMANDS.split())


def is_vllm_flag(name: str) -> bool:
    """Returns whether vLLM has the flag, which is spelt with dashes and may begin with `--no-`."""
    return name in VLLM_FLAGS or name.replace("--no-", "--", 1) in VLLM_FLAGS


def closest_flag(name: str, supported: Collection[str]) -> str | None:
    """Returns the supported flag of which `name` looks like a misspelling, if there is one.

    A name that is closer to an unsupported flag gets no suggestion, because that would mislead.
    """
    close = difflib.get_close_matches(name.lower(), {*supported, *VLLM_FLAGS}, n=1, cutoff=0.7)
    return close[0] if close and close[0] in supported else None
