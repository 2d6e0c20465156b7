import asyncio
import socket

from llamasup.backends.relay import new_session


def test_a_silent_connection_is_probed_within_a_minute_so_that_a_dropped_one_is_noticed():
    async def begin_an_answer(reader, writer):
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\n\r\n")
        await reader.read()
        writer.close()

    async def options_of_a_connection():
        async with await asyncio.start_server(begin_an_answer, "127.0.0.1") as server, new_session() as http:
            _, port = server.sockets[0].getsockname()
            async with http.get(f"http://127.0.0.1:{port}") as answer:
                option = answer.connection.transport.get_extra_info("socket").getsockopt
                return option(socket.SOL_SOCKET, socket.SO_KEEPALIVE), option(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE)

    is_probed, after_seconds = asyncio.run(options_of_a_connection())
    assert is_probed
    assert after_seconds <= 60
