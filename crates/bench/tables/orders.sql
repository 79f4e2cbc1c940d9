CREATE TABLE orders (
  id bigint PRIMARY KEY,
  revision integer NOT NULL DEFAULT 1,
  reference varchar(32) NOT NULL,
  customer varchar(32) NOT NULL,
  status varchar(20) NOT NULL,
  total decimal(12, 2) NOT NULL,
  is_gift smallint NOT NULL,
  note text,
  created_at timestamp(6) NOT NULL
);
