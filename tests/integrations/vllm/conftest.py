import os

# vLLM reads these while it is being imported. They also keep it from looking beyond this machine.
os.environ |= {"VLLM_TARGET_DEVICE": "cpu", "VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}
