"""The memory errors that libraries and schedulers put in their own words.

They are sought only in logs. A running job never treats one as a failed allocation, since retrying cannot cure it.
Patterns are written as in `oom_messages`. A row's name is the key to its remedy.
"""

from oomwise._base.oom_messages import KnownMessage, MessageKind

_row, _Kind = KnownMessage, MessageKind
# fmt: off
LIBRARY_MESSAGES = (
    # Inference engines
    _row("vllm-no-cache", _Kind.SHORTAGE, "cuda", "noavailablememoryforthecacheblocks",
         "vLLM had no room for a KV cache"),
    _row("vllm-no-cache", _Kind.SHORTAGE, "cuda", "notenoughgpumemoryavailabletoserve",
         "vLLM had no room for a KV cache"),
    _row("vllm-no-cache", _Kind.SHORTAGE, "cuda", "isavailableforthekvcache.reduce", "vLLM had no room for a KV cache"),
    _row("vllm-no-cache", _Kind.SHORTAGE, "cuda", "gib)exceedthedesiredgpumemory", "vLLM had no room for a KV cache"),
    _row("vllm-length", _Kind.SHORTAGE, "cuda", "islargerthanthe", "vLLM's KV cache was too small",
         r"islargerthanthe(?:maximumnumberoftokensthatcanbestoredinkvcache|availablekvcachememory)"),
    _row("vllm-mamba", _Kind.SHORTAGE, "cuda", "exceedsavailablemambacacheblocks", "vLLM's state cache was too small"),
    _row("vllm-not-free", _Kind.SHORTAGE, "cuda", "onstartupislessthan", "vLLM could not take its share of the GPU",
         r"onstartupislessthan(?:desiredgpumemory|theenginesbudget)"),
    _row("vllm-profiling", _Kind.SHORTAGE, "cuda", "errorinmemoryprofiling.initial",
         "vLLM could not measure its share of the GPU"),
    _row("vllm-load", _Kind.REFUSED, "cuda", "failedtoloadmodel-notenoughgpumemory", "vLLM could not load the weights"),
    _row("vllm-warm-up", _Kind.REFUSED, "cuda", "outofmemorywhilewarmingup", "vLLM ran out of memory in its warm-up"),
    _row("vllm-cpu", _Kind.REFUSED, "host", "forkv", "vLLM found too little RAM for its KV cache",
         r"islessthanrequestedmemoryforkv"),
    _row("vllm-cpu", _Kind.REFUSED, "host", "leavingnoneforthekvcache", "vLLM found too little RAM for its KV cache"),
    _row("vllm-swap", _Kind.REFUSED, "host", "toolargeswapspace", "vLLM found too little RAM for its swap space",
         r"(?<!possibly)toolargeswapspace"),
    _row("vllm-swap-full", _Kind.SHORTAGE, "host", "duetothelackofcpuswapspace", "vLLM could not swap out a request"),
    _row("sglang-no-cache", _Kind.SHORTAGE, "cuda", "notenoughmemory.pleasetrytoincrease--mem",
         "SGLang had no room for a KV cache"),
    _row("sglang-no-cache", _Kind.SHORTAGE, "cuda", "error:memorypoolsizeistoosmall",
         "SGLang had no room for a KV cache"),
    _row("sglang-mamba", _Kind.SHORTAGE, "cuda", "mamba", "SGLang's state cache was too small",
         r"notenough(?:gpumemoryforhybrid\(mamba|spaceformambacache)|statecacheistoosmalltoserve"),
    _row("sglang-pool", _Kind.SHORTAGE, "cuda", "outofmemory.trytoloweryourbatchsize", "SGLang's KV cache was full"),
    _row("sglang-pool", _Kind.SHORTAGE, "cuda", "alloc_req_slotsrunsoutofmemory", "SGLang's KV cache was full"),
    _row("sglang-unbalanced", _Kind.SHORTAGE, "cuda", "error:thememorycapacityisunbalanced",
         "SGLang could not take the same share of each GPU"),  # where the check is switched off, it is a warning
    _row("sglang-host", _Kind.REFUSED, "host", "notenoughhostmemory", "SGLang found too little RAM for its cache",
         r"notenoughhostmemory.{0,80}?\.requesting"),
    _row("memory-saver", _Kind.REFUSED, "cuda", "torch_memory_saver", "CUDA reported that it was out of memory",
         r"torch_memory_saver\.cpp\]cu(?:result|da)error(?::|result=)2(?!\d)"),
    _row("deepspeed-cache", _Kind.SHORTAGE, "cuda", "kv-cache", "DeepSpeed's KV cache was too small",
         r"insufficientmemorytoallocatekv-caches|notenoughfreeblocksinthekv-cache"),
    _row("transformers-cache", _Kind.SHORTAGE, "cuda", "notenoughmemoryforthe",
         "Continuous batching had no room for its KV cache", r"notenoughmemoryforthe(?:cache:|sizingprobe)"),
    # Loading and training
    _row("quantized-offload", _Kind.SHORTAGE, "cuda", "somemodulesaredispatchedonthecpuorthedisk",
         "The quantized model was placed partly off the GPU"),
    _row("quantized-offload", _Kind.SHORTAGE, "cuda", "cpuordisk", "The quantized model was placed partly off the GPU",
         r"withadevice_mapthatcontainsacpuordiskdevice|-bitprecisionwithcpuordiskoffload"),
    _row("disk-offload", _Kind.SHORTAGE, "cuda", "offload", "The model was placed partly on disk",
         r"weneedanoffload_dirtodispatch|device_maphadweightsoffloadedtothedisk|submodulewillbeoffloadedtodisk"
         r"|tryingtooffloadthewholemodeltothedisk"),
    _row("moved-offload", _Kind.SHORTAGE, "cuda", "cantmoveamodelthathassomemodulesoffloaded",
         "The model was placed partly off the GPU, and could not be moved"),
    _row("offloaded-save", _Kind.REFUSED, "host", "offloadedmodulemustfitincpumemory",
         "accelerate could not gather an offloaded module"),
    _row("no-batch", _Kind.SHORTAGE, "cuda", "noexecutablebatchsizefound", "accelerate's search for a batch failed"),
    _row("trainer-eval", _Kind.REFUSED, "cuda", "evaluationhitanout-of-memoryerror", "Trainer ran out of memory"),
    _row("nccl", _Kind.REFUSED, "cuda", "failedtocudamalloc", "NCCL could not allocate its buffers on the GPU"),
    _row("nccl-host", _Kind.REFUSED, "host", "failedtocudahostalloc", "NCCL could not pin host memory"),
    _row("nccl-host", _Kind.REFUSED, "host", "ncclwarnfailedtomalloc", "NCCL was refused host memory"),
    _row("locked-memory", _Kind.REFUSED, "host", "cannotallocatememory", "The InfiniBand driver could not lock memory",
         r"calltoibv_(?:reg_mr\w*|create_(?:cq|qp))failedwitherrorcannotallocatememory"),
    _row("locked-memory", _Kind.REFUSED, "host", "mlockfailedtoallocate", "DeepSpeed could not lock memory"),
    _row("nccl-shm", _Kind.REFUSED, "shm", "errorwhilecreatingsharedmemorysegment", "/dev/shm had no room for NCCL",
         r"errorwhilecreatingsharedmemorysegment/dev/shm[\w/-]*\(size\d+\)(?!,error:(?!nospace))"),
    _row("compiler", _Kind.REFUSED, "host", "bytesafteratotalof", "The compiler of an extension ran out of memory",
         r"outofmemoryallocating\d+bytesafteratotalof"),
    _row("compiler", _Kind.REFUSED, "host", "killedsignalterminatedprogramcc1plus",
         "The compiler of an extension was killed, most often for its use of RAM"),
    _row("ray-store", _Kind.SHORTAGE, "host", "objectstore", "Ray could not store an object",
         r"objectstorefullerror(?=:)|localobjectstoreisfull(?:ofobjects|andthelocaldisk)"),
    _row("ray-shm", _Kind.REFUSED, "shm", "exceeds/dev/shmsize", "/dev/shm had no room for Ray's object store"),
    # Clouds and schedulers
    _row("sagemaker", _Kind.KILLED, "host", "pleaseuseaninstancetypewithmorememory",
         "SageMaker ended the job for its use of RAM"),
    _row("ecs", _Kind.KILLED, "host", "containerkilledduetomemoryusage",
         "AWS Batch or ECS ended the container at its memory limit"),
    _row("vertex", _Kind.KILLED, "host", "replica", "Vertex AI ended the job for its use of RAM",
         r"replicaslowonmemory|thereplica[\w-]{1,40}?ranout-of-memory"),
    _row("cloud-run", _Kind.KILLED, "host", "exceededwith", "Cloud Run ended the container at its memory limit",
         r"memorylimitof\d+[mg]i?b?exceededwith"),
    _row("htcondor", _Kind.KILLED, "host", "jobhasgoneover", "HTCondor held the job at its memory limit",
         r"jobhasgoneover(?:cgroup)?memorylimit"),
    _row("grid-engine", _Kind.KILLED, "host", "hardlimit", "Grid Engine ended the job at its memory limit",
         r"exceeds(?:job|master)?hardlimit(?:h_vmem|h_rss|h_data|m_mem_free)"),
    _row("yarn", _Kind.KILLED, "host", "memorylimit", "YARN ended the container at its memory limit",
         r"killedbyyarnforexceeding(?:physical)?memorylimits|isrunning(?:\d+b)?beyond(?:the)?physicalmemorylimit"),
    # Not OOMs
    _row("scheduler-stop", _Kind.STOPPED, None, "hardlimith_",
         "Grid Engine ended the job for its time limit, not for memory.", r"hardlimith_(?:rt|cpu)"),
    _row("unschedulable", _Kind.LOOKALIKE, None, "memory",
         "The job never started: no node has the memory that it asks for. Ask for less, or choose larger nodes.",
         r"memoryspecificationcannotbesatisfied|nodesareavailable:.{0,300}?\dinsufficientmemory"),
    _row("cache-flushes", _Kind.LOOKALIKE, None, "allocatorcacheflushessincelaststep",
         "DeepSpeed warns of memory pressure: PyTorch had to flush its cache to serve a request, which slows each "
         "step. Lower train_micro_batch_size_per_gpu, stage3_max_live_parameters or stage3_prefetch_bucket_size."),
    _row("preemption", _Kind.LOOKALIKE, None, "becausethereisnotenoughkvcachespace",
         "vLLM's KV cache filled up, so it paused requests to compute them again later. That only costs time. "
         "Raise gpu_memory_utilization, or lower max_num_seqs."),
    _row("retraction", _Kind.LOOKALIKE, None, "retract",
         "SGLang's KV cache filled up, so it put requests back in its queue. That only costs time. "
         "Raise --schedule-conservativeness or --mem-fraction-static.",
         r"kvcachepoolisfull\.retractrequests|decodeoutofmemoryhappened"),
    _row("offloaded", _Kind.LOOKALIKE, None, "onthemetadevice",
         "The weights did not all fit on the GPU, so device_map left some on the CPU or the disk. That is slow, and "
         "they cannot be trained. Load the model in a 16-bit dtype or in 4 bits, or give it more GPUs.",
         r"onthemetadevice(?:device)?becausetheywereoffloaded"),
    _row("ray-tmp", _Kind.LOOKALIKE, None, "insteadof/dev/shmbecause/dev/shmhasonly",
         "Ray keeps its object store on disk, which is slow, because /dev/shm is small. Raise docker's --shm-size."),
)
# fmt: on
