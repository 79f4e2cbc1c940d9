//! The probe of RabbitMQ. AMQP shows neither a cluster id nor the durability of queues.

use async_trait::async_trait;
use lapin::Connection;
use lapin::protocol::constants::REPLY_SUCCESS;

use super::Settings;
use super::connection::explain_error;
use crate::Result;
use crate::brokers::probe::ProbeClient;
use crate::brokers::{BrokerInfo, publisher};

#[async_trait]
impl ProbeClient for Settings {
    type Connection = Connection;

    fn get_host_count(&self) -> usize {
        self.hosts.len()
    }

    async fn open_probe_connection(&self, host_index: usize) -> Result<Connection> {
        publisher::connect(self, host_index).await
    }

    async fn check_probe_connection(&self, connection: &Connection) -> Result<BrokerInfo> {
        open_and_close_channel(connection).await.map_err(explain_error)?;
        Ok(BrokerInfo::default())
    }
}

/// Opens and closes a channel, which needs no permission and is not logged.
pub async fn open_and_close_channel(connection: &Connection) -> lapin::Result<()> {
    let channel = connection.create_channel().await?;
    channel.close(REPLY_SUCCESS, "probe".into()).await
}
