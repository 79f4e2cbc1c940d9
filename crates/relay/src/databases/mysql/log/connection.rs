//! A blocking replication connection that exposes the binlog's events as one byte stream.
//!
//! `mysql_async`'s binlog reader is not used, because it buffers each event in memory and decompresses a whole
//! transaction there.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::time::Duration;

use mysql_common::constants::CapabilityFlags;
use mysql_common::io::ParseBuf;
use mysql_common::packets::binlog_request::BinlogRequest;
use mysql_common::packets::{AuthPlugin, AuthSwitchRequest, HandshakePacket, HandshakeResponse, SslRequest};
use mysql_common::proto::MySerialize;

use super::position::{FIRST_EVENT_OFFSET, TransactionBoundary};
use crate::Address;
use crate::databases::mysql::connection::DEFAULT_PORT;
use crate::databases::mysql::security::{ConnectionSecurity, NO_TLS_MESSAGE, TLS_SETTING_NAMES};
use crate::tls::DriverFailure;

const MAX_PACKET_BYTES: u32 = 1 << 30;
/// A payload of exactly this size continues in the next packet.
const MAX_PAYLOAD_BYTES: usize = 0xff_ffff;
const READ_BUFFER_BYTES: usize = 128 << 10;
/// The lower bound of the random replica id, which avoids the small ids that real replicas usually have.
const MIN_REPLICA_ID: u32 = 1 << 30;

// The first byte of a packet.
const OK_PACKET: u8 = 0;
const AUTH_MORE_DATA_PACKET: u8 = 1;
const AUTH_SWITCH_PACKET: u8 = 0xfe;
const ERROR_PACKET: u8 = 0xff;
const COM_QUERY: u8 = 3;

// The messages of `caching_sha2_password`.
const REQUEST_PUBLIC_KEY: u8 = 2;
const FAST_AUTH_SUCCESS: u8 = 3;
const PERFORM_FULL_AUTH: u8 = 4;

trait ReadWrite: Read + Write {}
impl<T: Read + Write> ReadWrite for T {}

/// A connection that reads the binlog as a replica does.
pub struct BinlogConnection {
    socket: BufReader<Box<dyn ReadWrite>>,
    sequence_id: u8,
    /// The number of unread bytes in the current packet.
    remaining_bytes: usize,
    /// Whether the next packet continues the current one.
    is_continued: bool,
}

/// An error packet from the server. It is wrapped in an [`io::Error`].
#[derive(Debug)]
pub struct ServerError {
    /// The server's error number.
    pub code: u16,
    /// The server's message, without the SQLSTATE.
    pub message: String,
}

impl BinlogConnection {
    /// Connects to the first host of `address`, negotiates TLS and authenticates. `timeout` applies to connecting and
    /// to each read.
    pub fn connect(address: &Address, timeout: Duration) -> io::Result<Self> {
        let (host, port) = &address.hosts[0];
        let mut socket = Err(io::ErrorKind::NotFound.into());
        for candidate in (host.as_str(), port.unwrap_or(DEFAULT_PORT)).to_socket_addrs()? {
            socket = socket.or_else(|_: io::Error| TcpStream::connect_timeout(&candidate, timeout));
        }
        let socket = socket?;
        socket.set_read_timeout(Some(timeout))?;
        socket.set_nodelay(true)?;
        let mut connection = Self::from_stream(Box::new(socket), 0);
        let handshake = connection.receive_packet()?;
        let handshake: HandshakePacket<'_> = ParseBuf(&handshake).parse(())?;
        let mut capabilities = CapabilityFlags::CLIENT_PROTOCOL_41 | CapabilityFlags::CLIENT_SECURE_CONNECTION;
        match ConnectionSecurity::from_address(address).map_err(io::Error::other)? {
            Some(security) if handshake.capabilities().contains(CapabilityFlags::CLIENT_SSL) => {
                const UTF8MB4_COLLATION_ID: u8 = 45;
                capabilities |= CapabilityFlags::CLIENT_SSL | CapabilityFlags::CLIENT_PLUGIN_AUTH;
                connection.send_packet(&serialize_packet(&SslRequest::new(
                    capabilities,
                    MAX_PACKET_BYTES,
                    UTF8MB4_COLLATION_ID,
                )))?;
                let tls_session = security.tls.create_session(host).map_err(io::Error::other)?;
                let mut tls_stream = openssl::ssl::SslStream::new(tls_session, connection.socket.into_inner())?;
                tls_stream.connect().map_err(|error| {
                    io::Error::other(DriverFailure::parse(error.to_string()).into_error(&TLS_SETTING_NAMES))
                })?;
                connection = Self::from_stream(Box::new(tls_stream), connection.sequence_id + 1);
            }
            Some(security) if security.is_required => return Err(io::Error::other(NO_TLS_MESSAGE)),
            _ => {}
        }
        connection.authenticate(address, &handshake, capabilities)?;
        Ok(connection)
    }

    /// Requests the binlog from `start`. After this call, reading from the connection yields events.
    pub fn request_binlog_dump(&mut self, start: &TransactionBoundary, is_mariadb: bool) -> io::Result<()> {
        // The long `net_write_timeout` keeps the connection open while the relay waits for its broker.
        self.execute_query(
            "SET @master_binlog_checksum = 'NONE', @source_binlog_checksum = 'NONE', @mariadb_slave_capability = 4, \
             @master_heartbeat_period = 500000000, @source_heartbeat_period = 500000000, net_write_timeout = 86400",
        )?;
        // The server disconnects an earlier replica with the same id, so each connection uses a random one.
        let request = BinlogRequest::new(fastrand::u32(MIN_REPLICA_ID..)).with_pos(FIRST_EVENT_OFFSET);
        let request = match &start.gtids {
            Some(gtids) if !is_mariadb => request
                .with_use_gtid(true)
                .with_sids(gtids.format_parts().map(|part| part.parse()).collect::<io::Result<Vec<_>>>()?),
            Some(gtids) if !gtids.is_empty() => {
                self.execute_query(&format!("SET @slave_connect_state = '{}'", String::from(gtids.clone())))?;
                request
            }
            _ => request.with_filename(start.position.file.as_bytes()).with_pos(start.position.offset),
        };
        self.sequence_id = 0;
        self.send_packet(&serialize_packet(&request.as_cmd()))
    }

    /// Whether no input is buffered, so that the next read may block.
    pub fn is_buffer_empty(&self) -> bool {
        self.socket.buffer().is_empty()
    }

    fn from_stream(stream: Box<dyn ReadWrite>, sequence_id: u8) -> Self {
        Self {
            socket: BufReader::with_capacity(READ_BUFFER_BYTES, stream),
            sequence_id,
            remaining_bytes: 0,
            is_continued: false,
        }
    }

    fn authenticate(
        &mut self,
        address: &Address,
        handshake: &HandshakePacket<'_>,
        capabilities: CapabilityFlags,
    ) -> io::Result<()> {
        let mut nonce = handshake.nonce();
        let password = address.password.as_deref();
        let plugin = handshake.auth_plugin().filter(is_supported_plugin).unwrap_or(AuthPlugin::MysqlNativePassword);
        let auth_data = plugin.gen_data(password, &nonce);
        let user = address.user.as_deref().map(str::as_bytes);
        let version = (8, 0, 0);
        let database = None::<&[u8]>;
        let response = HandshakeResponse::new(
            auth_data.as_deref(),
            version,
            user,
            database,
            Some(plugin),
            capabilities,
            None,
            MAX_PACKET_BYTES,
        );
        self.send_packet(&serialize_packet(&response))?;
        loop {
            match self.receive_packet()?.as_slice() {
                [OK_PACKET, ..] => return Ok(()),
                packet @ [AUTH_SWITCH_PACKET, ..] => {
                    let request: AuthSwitchRequest<'_> = ParseBuf(packet).parse(())?;
                    let plugin =
                        Some(request.auth_plugin()).filter(is_supported_plugin).ok_or(io::ErrorKind::Unsupported)?;
                    nonce = request.plugin_data().to_vec();
                    self.send_packet(plugin.gen_data(password, &nonce).as_deref().unwrap_or_default())?;
                }
                // The server has the password's hash cached, and an OK packet follows.
                [AUTH_MORE_DATA_PACKET, FAST_AUTH_SUCCESS] => {}
                // Otherwise it needs the password itself, over TLS or encrypted with its public key.
                [AUTH_MORE_DATA_PACKET, PERFORM_FULL_AUTH] if capabilities.contains(CapabilityFlags::CLIENT_SSL) => {
                    self.send_packet(&[password.unwrap_or_default().as_bytes(), &[0]].concat())?;
                }
                [AUTH_MORE_DATA_PACKET, PERFORM_FULL_AUTH] => self.send_packet(&[REQUEST_PUBLIC_KEY])?,
                [AUTH_MORE_DATA_PACKET, public_key @ ..] => {
                    let password = password.unwrap_or_default().bytes().chain([0]);
                    let masked: Vec<u8> = password.zip(nonce.iter().cycle()).map(|(byte, mask)| byte ^ mask).collect();
                    self.send_packet(&mysql_common::crypto::encrypt(&masked, public_key))?;
                }
                _ => return Err(io::ErrorKind::InvalidData.into()),
            }
        }
    }

    fn execute_query(&mut self, text: &str) -> io::Result<()> {
        self.sequence_id = 0;
        self.send_packet(&[&[COM_QUERY], text.as_bytes()].concat())?;
        self.receive_packet()?;
        Ok(())
    }

    fn send_packet(&mut self, body: &[u8]) -> io::Result<()> {
        let header = (body.len() as u32 | u32::from(self.sequence_id) << 24).to_le_bytes();
        self.socket.get_mut().write_all(&[&header, body].concat())
    }

    fn receive_packet(&mut self) -> io::Result<Vec<u8>> {
        self.read_packet_header()?;
        let mut body = vec![0; std::mem::take(&mut self.remaining_bytes)];
        self.socket.read_exact(&mut body)?;
        if let [ERROR_PACKET, rest @ ..] = body.as_slice() { Err(parse_error_packet(rest)) } else { Ok(body) }
    }

    fn read_packet_header(&mut self) -> io::Result<()> {
        let mut header = [0; 4];
        self.socket.read_exact(&mut header)?;
        self.remaining_bytes = u32::from_le_bytes(header) as usize & MAX_PAYLOAD_BYTES;
        self.sequence_id = header[3].wrapping_add(1);
        self.is_continued = self.remaining_bytes == MAX_PAYLOAD_BYTES;
        Ok(())
    }
}

impl BufRead for BinlogConnection {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while self.remaining_bytes == 0 {
            let is_first_packet = !self.is_continued;
            self.read_packet_header()?;
            if is_first_packet {
                let mut status = [0];
                self.socket.read_exact(&mut status)?;
                self.remaining_bytes = self.remaining_bytes.saturating_sub(1);
                if status != [OK_PACKET] {
                    let mut rest = vec![0; self.remaining_bytes];
                    self.socket.read_exact(&mut rest)?;
                    return Err(if status == [ERROR_PACKET] {
                        parse_error_packet(&rest)
                    } else {
                        io::ErrorKind::UnexpectedEof.into()
                    });
                }
            }
        }
        // Any signal interrupts a read from a socket that has a timeout.
        while let Err(error) = self.socket.fill_buf() {
            if error.kind() != io::ErrorKind::Interrupted {
                return Err(error);
            }
        }
        match self.socket.buffer() {
            [] => Err(io::ErrorKind::UnexpectedEof.into()),
            buffered => Ok(&buffered[..buffered.len().min(self.remaining_bytes)]),
        }
    }

    fn consume(&mut self, amount: usize) {
        self.remaining_bytes -= amount;
        self.socket.consume(amount);
    }
}

impl Read for BinlogConnection {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let amount = self.fill_buf()?.read(buffer)?;
        self.consume(amount);
        Ok(amount)
    }
}

impl std::fmt::Display for ServerError {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for ServerError {}

fn parse_error_packet(packet: &[u8]) -> io::Error {
    let (code, rest) = packet.split_first_chunk().unwrap_or((&[0; 2], packet));
    let message = rest.strip_prefix(b"#").and_then(|state| state.get(5..)).unwrap_or(rest);
    io::Error::other(ServerError {
        code: u16::from_le_bytes(*code),
        message: String::from_utf8_lossy(message).into_owned(),
    })
}

fn is_supported_plugin(plugin: &AuthPlugin<'_>) -> bool {
    matches!(plugin, AuthPlugin::MysqlNativePassword | AuthPlugin::CachingSha2Password)
}

fn serialize_packet(packet: &impl MySerialize) -> Vec<u8> {
    let mut bytes = Vec::new();
    packet.serialize(&mut bytes);
    bytes
}
