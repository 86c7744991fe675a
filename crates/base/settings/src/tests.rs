use super::*;

fn variables(pairs: &[(&str, &str)]) -> Environment {
    pairs.iter().map(|&(name, value)| (name.into(), value.into())).collect()
}

fn with(name: &str, value: &str) -> Result<Config> {
    Config::resolve(
        Settings::new(),
        &variables(&[("RANK", "1"), ("WORLD_SIZE", "2"), (name, value)]),
    )
}

#[test]
fn the_builder_beats_the_variable_which_beats_the_launcher() {
    let environment = variables(&[("RANK", "1"), ("WORLD_SIZE", "8"), ("ALLRAIL_RANK", "2")]);
    let config = Config::resolve(Settings::new(), &environment).unwrap();
    assert_eq!((config.rank, config.world_size), (2, 8));
    assert_eq!(Config::resolve(Settings::new().rank(3), &environment).unwrap().rank, 3);
}

#[test]
fn every_launcher_is_understood() {
    for (rank, size) in
        [("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")]
    {
        let config =
            Config::resolve(Settings::new(), &variables(&[(rank, "3"), (size, "4")])).unwrap();
        assert_eq!((config.rank, config.world_size), (3, 4));
    }
    let torchrun = variables(&[
        ("RANK", "0"),
        ("WORLD_SIZE", "1"),
        ("MASTER_ADDR", "fd00::1"),
        ("MASTER_PORT", "29500"),
    ]);
    assert_eq!(Config::resolve(Settings::new(), &torchrun).unwrap().coordinator, "[fd00::1]:63458");
    assert!(!is_launched(&variables(&[("SLURM_PROCID", "0"), ("SLURM_NTASKS", "4")])));
}

#[test]
fn torchrun_jobs_with_nearby_master_ports_share_no_port_and_no_name() {
    let job = |port: u32| {
        let port = port.to_string();
        let torchrun =
            [("RANK", "0"), ("WORLD_SIZE", "1"), ("MASTER_ADDR", "a"), ("MASTER_PORT", &port)];
        let config = Config::resolve(Settings::new(), &variables(&torchrun)).unwrap();
        [format!("a:{port}"), config.coordinator, config.job]
    };
    let all: std::collections::BTreeSet<_> = (29_000..31_000).flat_map(job).collect();
    assert_eq!(all.len(), 3 * 2000);
}

#[test]
fn values_are_read_as_typed() {
    for (text, seconds) in [
        ("90", 90.0),
        (" 1.5 \r\n", 1.5),
        ("500 ms", 0.5),
        ("5M", 300.0),
        ("1h 30min", 5400.0),
        ("2.5s", 2.5),
    ] {
        assert_eq!(
            with("ALLRAIL_TIMEOUT", text).unwrap().timeout,
            Some(Duration::from_secs_f64(seconds)),
            "{text}"
        );
    }
    assert_eq!(with("ALLRAIL_TIMEOUT", "None").unwrap().timeout, None);
    assert_eq!(with("ALLRAIL_TRANSPORT", " TCP\r").unwrap().transport, Transport::Tcp);
    assert_eq!(with("ALLRAIL_TRANSPORT", "").unwrap().transport, Transport::Auto);
    assert_eq!(with("ALLRAIL_PROGRESS", "0").unwrap().progress, Progress::Off);
    for (text, bytes) in
        [("8", 8), ("4k", 4096), ("1.5 MiB", 3 << 19), ("2GB", 2 << 30), ("16Mi", 16 << 20)]
    {
        assert_eq!(parse_size(text), Ok(bytes));
    }
    for (text, address) in
        [("Head", "head:29600"), ("tcp://10.0.0.1:5/", "10.0.0.1:5"), ("::1", "[::1]:29600")]
    {
        assert_eq!(with("ALLRAIL_COORDINATOR", text).unwrap().coordinator, address);
    }
}

#[test]
fn bad_values_are_refused_with_the_reason() {
    for (name, value, reason) in [
        ("ALLRAIL_TIMEOUT", "0", "ALLRAIL_TIMEOUT is zero"),
        ("ALLRAIL_TIMEOUT", "-3", "expected seconds"),
        ("ALLRAIL_HEARTBEAT_TIMEOUT", "10ms", "at least 1s"),
        (
            "ALLRAIL_TRANSPORT",
            "udp",
            r#"ALLRAIL_TRANSPORT is "udp": expected one of auto, shm, tcp"#,
        ),
        ("ALLRAIL_RDMA_TRAFFIC_CLASS", "0x100", "is 256, but must be from 0 to 255"),
        ("ALLRAIL_RDMA_TIMEOUT_EXPONENT", "0", "from 1 to 31"),
        ("ALLRAIL_RDMA_PARTITION_KEY", "32769", "expected a hexadecimal key"),
        ("ALLRAIL_RDMA_GID", "mlx5_0=auto", "expected a number from 0 to 255"),
        ("ALLRAIL_COORDINATOR", "head:0", "has port 0"),
        ("ALLRAIL_MEMORY", "lots", "expected a size"),
        ("ALLRAIL_WORLD_SIZE", "0", "between 1 and"),
        ("ALLRAIL_RANK", "2", "a world of 2 has no rank 2"),
        ("RANK", "one", r#"RANK is "one": expected a whole number"#),
        ("ALLRAIL_COORDINATOR", "head:99999", "expected host:port"),
    ] {
        let error = with(name, value).unwrap_err().to_string();
        assert!(error.contains(reason), "{error}");
    }
    assert!(
        Config::resolve(Settings::new(), &Environment::new())
            .unwrap_err()
            .to_string()
            .contains("ALLRAIL_RANK is not set")
    );
}

#[test]
fn mistyped_variables_are_noticed() {
    let environment =
        variables(&[("ALLRAIL_TIMOUT", "1"), ("ALLRAIL_RANK", "0"), ("ALLRAIL_SERVICE_HOST", "x")]);
    assert_eq!(unknown_variables(&environment).collect::<Vec<_>>(), ["ALLRAIL_TIMOUT"]);
}
