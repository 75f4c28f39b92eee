"""What ONNX Runtime knows under `options.session`, as of its version 1.32."""

# The attributes of SessionOptions. A dict is an enum: its members, and their numbers.
ATTRIBUTES: dict[str, type | dict[str, int]] = {
    "enable_cpu_mem_arena": bool,
    "enable_mem_pattern": bool,
    "enable_mem_reuse": bool,
    "enable_profiling": bool,
    "execution_mode": {"ORT_SEQUENTIAL": 0, "ORT_PARALLEL": 1},
    "execution_order": {"DEFAULT": 0, "PRIORITY_BASED": 1, "MEMORY_EFFICIENT": 2},
    "graph_optimization_level": {
        "ORT_DISABLE_ALL": 0,
        "ORT_ENABLE_BASIC": 1,
        "ORT_ENABLE_EXTENDED": 2,
        "ORT_ENABLE_LAYOUT": 3,
        "ORT_ENABLE_ALL": 99,
    },
    "inter_op_num_threads": int,
    "intra_op_num_threads": int,
    "log_severity_level": int,
    "log_verbosity_level": int,
    "logid": str,
    "optimized_model_filepath": str,
    "profile_file_prefix": str,
    "use_deterministic_compute": bool,
    "use_per_session_threads": bool,
}
# The method of SessionOptions, as a key that takes a path or a list of paths.
LIBRARIES = "register_custom_ops_library"

# Configuration entries. ONNX Runtime takes any key here, and ignores those that it does not know.
_ENTRIES = {
    "mlas": """
        disable_kleidiai enable_gemm_fastmath_arm64_bfloat16 kleidiai.conv_igemm_max_work
        nchwc_depthwise_sliding nchwc_pointwise_conv_max_input_channel_batch qnbit.force_fp32
        use_lut_gemm
    """,
    "optimization": """
        constant_folding_max_output_size_in_bytes disable_specified_optimizers
        enable_cast_chain_elimination enable_gelu_approximation minimal_build_optimizations
    """,
    "session": """
        allow_released_opsets_only collect_node_memory_stats_to_file debug_layout_transformation
        disable_aot_function_inlining disable_cpu_ep_fallback disable_double_qdq_remover
        disable_model_compile disable_prepacking disable_qdq_constant_folding disable_quant_qdq
        dynamic_block_base enable_dq_matmulnbits_fusion enable_moe_expert_counting
        enable_moe_expert_statistics enable_quant_qdq_cleanup enable_saved_runtime_optimizations
        external_data_loader.chunk_bytes external_data_loader.min_size_bytes
        external_data_loader.pinned_memory_bytes external_data_loader.threads
        fail_on_suboptimal_compiled_model force_spinning_stop function_expansion_byte_limit
        function_expansion_node_limit gqa_value_layout graph_optimizations_loop_level
        inter_op.allow_spinning inter_op.spin_backoff_max inter_op.spin_duration_us
        intra_op.allow_spinning intra_op.spin_backoff_max intra_op.spin_duration_us
        intra_op_thread_affinities kernel_dispatch_policy layer_assignment_settings
        load_model_format max_shape_override model_external_initializers_file_folder_path
        moe_expert_counter_alpha moe_expert_counter_beta moe_expert_counter_state_file
        name_based_layer_assignment node_partition_config_file
        optimized_model_external_initializers_file_name
        optimized_model_external_initializers_min_size_in_bytes prepack.enable_parallel
        qdq_matmulnbits_accuracy_level qdq_matmulnbits_block_size qdqisint8allowed
        record_ep_graph_assignment_info resource_cuda_partitioning_settings
        save_external_prepacked_constant_initializers save_model_format set_denormal_as_zero
        strict_shape_type_inference strict_workspace_verification
        use_device_allocator_for_initializers use_env_allocators
        use_external_initializer_file_buffers_directly use_memory_mapped_ort_model
        use_ort_model_bytes_directly use_ort_model_bytes_for_initializers x64quantprecision
    """,
}
ENTRIES = tuple(f"{area}.{key}" for area, keys in _ENTRIES.items() for key in keys.split())
# Families whose keys depend on the provider or the build.
OPEN_FAMILIES = ("ep.", "session.moe.offload.")
