import socket

from pdrouter.net import LOOPBACK, bind, free_ports, listen


def test_ports_for_many_workers_all_differ():
    assert len(set(free_ports(500))) == 500


def test_a_port_is_kept_for_the_server_that_it_is_meant_for():
    ports = free_ports(200)
    for _ in range(2000):
        with socket.create_server((LOOPBACK, 0)) as stranger:
            assert stranger.getsockname()[1] not in ports
    with bind(LOOPBACK, ports[0]) as server:
        listen(server)
